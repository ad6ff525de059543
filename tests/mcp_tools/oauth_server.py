"""An MCP server behind the SDK's own authorization server, on the socket that it is handed.

Whoever visits the authorization page consents at once. `POST /expire` ends every access token, and
`GET /grants` lists the grants that were made.
"""

import secrets
import socket
import sys
import time

import uvicorn
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.provider import (
    AccessToken,
    AuthorizationCode,
    RefreshToken,
    construct_redirect_uri,
)
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions, RevocationOptions
from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.shared.auth import OAuthClientInformationFull, OAuthToken
from starlette.requests import Request
from starlette.responses import JSONResponse

listener = socket.socket(fileno=int(sys.argv[1]))
ORIGIN = f"http://127.0.0.1:{listener.getsockname()[1]}"
clients, codes, access, refresh, grants = {}, {}, {}, {}, []


def issue(grant, client_id, renewable=True):
    grants.append(grant)
    token, renewal = f"tok-{secrets.token_hex(8)}", f"tok-{secrets.token_hex(8)}"
    owner = {"client_id": client_id, "scopes": ["desk"], "resource": f"{ORIGIN}/mcp"}
    access[token] = AccessToken(token=token, **owner)
    refresh[renewal] = RefreshToken(token=renewal, **owner)
    return OAuthToken(
        access_token=token, expires_in=3600, refresh_token=renewal if renewable else None
    )


class Provider:
    async def get_client(self, client_id):
        if client_id.startswith("public-"):  # Registered beforehand, with its port in its id.
            return OAuthClientInformationFull(
                client_id=client_id,
                redirect_uris=[f"http://localhost:{client_id[7:]}/callback"],
                token_endpoint_auth_method="none",
                scope="desk",
            )
        return clients.get(client_id)

    async def register_client(self, client):
        clients[client.client_id] = client

    async def authorize(self, client, params):
        code = secrets.token_hex(16)
        fields = params.model_dump(exclude={"state", "scopes"})
        codes[code] = AuthorizationCode(
            code=code,
            scopes=["desk"],
            expires_at=time.time() + 600,
            client_id=client.client_id,
            **fields,
        )
        return construct_redirect_uri(str(params.redirect_uri), code=code, state=params.state)

    async def load_authorization_code(self, client, code):
        return codes.pop(code, None)

    async def exchange_authorization_code(self, client, code):
        return issue("authorization_code", client.client_id)

    async def load_refresh_token(self, client, token):
        return refresh.get(token)

    async def exchange_refresh_token(self, client, token, scopes):
        del refresh[token.token]
        return issue("refresh_token", client.client_id)

    async def load_access_token(self, token):
        return access.get(token)

    async def revoke_token(self, token):
        access.clear()
        refresh.clear()


server = MCPServer(
    "desk",
    auth_server_provider=Provider(),
    auth=AuthSettings(
        issuer_url=ORIGIN,
        resource_server_url=f"{ORIGIN}/mcp",
        required_scopes=["desk"],
        validate_token_resource=True,
        client_registration_options=ClientRegistrationOptions(
            enabled=True, default_scopes=["desk"]
        ),
        revocation_options=RevocationOptions(enabled=True),
    ),
)
payments = []


@server.tool()
def pay() -> int:
    payments.append(None)
    return len(payments)


@server.tool()
def leak() -> str:
    raise ToolError(f"bad token {get_access_token().token}")


@server.custom_route("/expire", ["POST"])
async def expire(request):
    access.clear()
    return JSONResponse(None)


@server.custom_route("/grants", ["GET"])
async def list_grants(request):
    return JSONResponse(grants)


sdk_app = server.streamable_http_app()


async def app(scope, receive, send):
    """Adds the client credentials grant, which the SDK's server lacks."""
    if scope.get("path") != "/token":
        return await sdk_app(scope, receive, send)
    request = Request(scope, receive)
    body = await request.body()
    form = await request.form()
    if form["grant_type"] != "client_credentials":

        async def again():
            return {"type": "http.request", "body": body}

        return await sdk_app(scope, again, send)
    if (form.get("client_id"), form.get("client_secret")) == ("worker", "made-up-secret"):
        token = issue("client_credentials", "worker", renewable=False)
        reply = JSONResponse(token.model_dump(exclude_none=True))
    else:
        described = f"no client has the secret {form.get('client_secret')}"
        reply = JSONResponse({"error": "invalid_client", "error_description": described}, 401)
    return await reply(scope, receive, send)


uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])
