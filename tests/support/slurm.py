"""A Slurm cluster of a controller and two nodes."""

import os
from contextlib import closing, contextmanager

from support.namespaces import Network
from support.runs import wait_for

PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged")
_CONFIGURATION = """
ClusterName=test
SlurmctldHost=login
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0,sched_min_interval=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
NodeName=node[1-2] CPUs=4
PartitionName=main Nodes=ALL Default=YES MaxTime=60 PriorityTier=1
PartitionName=cheap Nodes=ALL MaxTime=60 PriorityTier=1 PreemptMode=CANCEL GraceTime=120
PartitionName=cheapest Nodes=ALL MaxTime=60 PriorityTier=1 PreemptMode=CANCEL
PartitionName=evals Nodes=node2 MaxTime=30 PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


@contextmanager
def slurm_cluster(folder):
    """The network, whose head is the login node."""
    (folder / "slurm.conf").write_text(_CONFIGURATION.format(folder=folder))
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    with closing(Network(folder, ["login", "node1", "node2"], {"SLURM_CONF": str(folder / "slurm.conf")})) as network:
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        network.head.start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_for((folder / "munge.socket").exists)
        network.head.start("slurmctld", "-D")
        for node in network.hosts[1:]:
            node.start("slurmd", "-D")
        wait_for(lambda: network.head.run("sinfo", "-h", "-p", "main", "-o", "%D %T", check=False) == "2 idle\n")
        yield network
