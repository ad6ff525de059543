"""OAuth for one server. The SDK runs the flows, and renews and stores the tokens.

A request never opens a browser, since it may be a worker's. It fails with `SignInNeeded`, and
`sign_in` is a step of its own.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import click
import httpx2
from mcp.client import oauth as sdk

from salvor_core.specs import ConfigError

from .settings import OAuth, Target


@contextmanager
def _checked() -> Iterator[None]:
    """The SDK checks settings as it builds its objects."""
    try:
        yield
    except ValueError as error:
        raise ConfigError(f"its `oauth` is not valid: {error}") from None


class Authorizer:
    def __init__(self, target: Target, settings: OAuth) -> None:
        self._target, self._settings = target, settings
        self._challenge: sdk.Challenge | None = None
        self._auth: httpx2.Auth | None = None
        folder = settings.token_dir or Path(click.get_app_dir("salvor"), "mcp-tokens")
        self._store = _TokenFile(Path(folder))

    async def auth(self) -> httpx2.Auth:
        if self._auth is None:
            by_browser = self._settings.grant == "browser"
            self._auth = await self._user() if by_browser else self._service()
        return self._auth

    def needs_person(self, error: sdk.OAuthError) -> bool:
        """Whether signing in would help. If so, what the server asked for is kept for that."""
        if self._settings.grant == "browser" and isinstance(error, sdk.AuthorizationRequiredError):
            self._challenge = error.challenge or self._challenge
            return True
        return False

    async def is_offered(self) -> bool:
        with suppress(sdk.OAuthError):
            return bool(self._challenge or await self._user_of(None).discover())
        return False

    async def sign_in(self) -> None:
        await sdk.authorize_in_browser(await self._user(), self._challenge)

    async def sign_out(self) -> None:
        await (await self._user()).delete_tokens()

    @_checked()
    def _service(self) -> httpx2.Auth:
        settings = self._settings
        return sdk.ClientCredentialsAuth(
            self._target.url,
            issuer=settings.issuer,
            client_id=settings.client_id,
            client_secret=settings.client_secret,
            scopes=settings.scopes or (),
        )

    async def _user(self) -> sdk.UserAuth:
        settings, client = self._settings, None
        if settings.client_id:
            # Only a client with no secret may leave its issuer to the server.
            found = None if settings.issuer else await self._user_of(None).discover()
            client = sdk.RegisteredClient(
                issuer=found.authorization_server.issuer if found else settings.issuer,
                client_id=settings.client_id,
                client_secret=settings.client_secret or None,
            )
        return self._user_of(client)

    @_checked()
    def _user_of(self, client: sdk.RegisteredClient | None) -> sdk.UserAuth:
        settings, url = self._settings, self._target.url
        for_server = sdk.ServerSettings(
            client=client,
            issuer=settings.issuer or None,
            scopes=settings.scopes,
            redirect_uri=settings.redirect_uri or None,
            allow_fixed_redirect_uri=bool(settings.redirect_uri),
        )
        app = sdk.OAuthApp("Salvor", store=self._store, server_settings={url: for_server})
        return app.auth(url, user_id="local")


class _TokenFile(sdk.FileOAuthStore):
    """Made by the first sign-in, so that a server which asks for none needs no writable home."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, encryption_key=None)
        self._folder = folder

    async def get(self, key: sdk.StoreKey) -> str | None:
        return await super().get(key) if self._folder.exists() else None


def explain(error: Exception) -> str:
    """The SDK's advice names its own parameters, so ours is put in their place."""
    if isinstance(error, sdk.PreRegistrationRequiredError):
        return (
            f"{error.issuer} does not register clients by itself; register one there, and give its"
            " `client_id` and `redirect_uri` in `oauth`"
        )
    if isinstance(error, sdk.AuthorizationRequiredError) and error.reason == "insufficient_scope":
        scopes = " ".join(error.challenge.scopes) if error.challenge else ""
        return f"it needs more scopes ({scopes or 'it does not say which'}) in `oauth.scopes`"
    code = error.error_code if isinstance(error, sdk.OAuthError) else None
    return f"{error} ({code})" if code and code not in str(error) else str(error)
