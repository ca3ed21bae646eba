"""Finding out who is calling, and which run they may reach. Every route of the API depends on this."""

from typing import Annotated

import sqlalchemy as sa
from fastapi import Depends, HTTPException, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from outlast.server.http.limits import RateLimit
from outlast.server.protocol import RefusedError, is_run_id
from outlast.server.queue import accounts, ledger
from outlast.server.queue.database import RunRow, UserRow

Credentials = Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))]


class Authenticator:
    """Checks keys and the rate limit. Its methods are FastAPI dependencies."""

    def __init__(self, engine: sa.Engine, requests_per_second: int) -> None:
        self._engine = engine
        self._rate_limit = RateLimit(requests_per_second)

    def current_user(self, request: Request, credentials: Credentials) -> UserRow:
        """Return the user whose key the request has, or raise status 401.

        The request counts towards that user's rate limit. Without a valid key, it counts towards its address's.
        """
        user = accounts.user_with_key(self._engine, credentials.credentials) if credentials else None
        if user:
            self._rate_limit.check(user.id)
            return user
        self._rate_limit.check(request.client.host if request.client else None)
        cause = "The key is wrong or has been revoked." if credentials else "This server needs a key."
        raise HTTPException(401, f"{cause} Ask its administrator for one.", {"WWW-Authenticate": "Bearer"})

    def requested_run(self, request: Request, credentials: Credentials, run: str) -> RunRow:
        """Return the run that the request's path names, or raise status 404 if the caller may not see it."""
        # This is called directly, since each FastAPI dependency costs a passage through a thread.
        user = self.current_user(request, credentials)
        row = ledger.find(self._engine, run, viewer=user) if is_run_id(run) else None
        if not row:
            raise RefusedError(404, f"You have no run {run!r:.40} on this server. See outlast queue --all.")
        return row
