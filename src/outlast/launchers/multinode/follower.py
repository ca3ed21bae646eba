"""What every machine but the supervisor's does, in a job whose machines were all started together."""

import socket
import threading
import time

from outlast.errors import InputError
from outlast.launchers.handover import Outcome
from outlast.launchers.interface import RunRequest
from outlast.launchers.multinode.mailbox import Mailbox, NodeMessage
from outlast.launchers.multinode.nodes import Agent, Order
from outlast.runs.lease import LEASE_SECONDS
from outlast.storage.records import Json
from outlast.system.signals import StoppedError


def follow_leader(request: RunRequest, index: int, count: int, place: Json | None = None) -> Outcome:
    """Be node `index` of `count`: carry out the leader's orders until it says how the run ended, and return that.

    Raise StoppedError if the leader dies or the user stops us, and InputError if no leader ever appears. In those cases
    the ranks are not killed: once this process exits they finish any save under way, for the next supervisor to commit.
    """
    store = request.store
    signals = request.signals
    mailbox = Mailbox(store, "node")
    agent_has_news = threading.Event()
    agent = Agent(store, request.job, request.spawner, agent_has_news)
    patience_seconds = max(request.job.compute.hang_timeout.amount, LEASE_SECONDS + store.stale_seconds())
    leader_name: str | None = None
    orders: dict[str, Order] = {}
    began = time.monotonic()
    request.spawner.warm()
    try:
        while True:
            report = agent.exchange(orders, place)
            message = NodeMessage(
                index=index, count=count, leader=leader_name, warned=bool(signals.first), report=report
            )
            # A leader admits only a process whose heartbeat it has seen change.
            mailbox.send(message, force_heartbeat=not leader_name)
            mailbox.wait(agent_has_news)

            candidates = [leader_name] if leader_name else mailbox.other_names("leader")
            for name in candidates:
                reply = mailbox.read(name)
                if not reply or mailbox.name not in reply.orders:
                    continue
                if reply.outcome:
                    agent.close()
                    return reply.outcome
                leader_name = name
                orders = reply.orders[mailbox.name]

            if leader_name and mailbox.is_silent(leader_name):
                raise StoppedError("The run's supervisor went away. Repeat the command to continue.")
            if signals.at_once or (signals.first and not leader_name):
                raise StoppedError("Stopped. Repeat the command to continue.")
            if not leader_name and time.monotonic() - began > patience_seconds:
                raise InputError(
                    f"{socket.gethostname()} has found no supervisor in {store.url}. Either it has not started, "
                    "or this machine does not see its run folder. Use a shared file system or an s3:// URL."
                )
    finally:
        mailbox.delete(mailbox.name)
