"""Who is using the page, and whether a form was sent by them or by another site."""

import hmac
import time
from collections.abc import Awaitable, Callable
from urllib.parse import quote, unquote

from aiohttp import web

from quotad.outbound.retrying import Unavailable
from quotad.page.rendering import render
from quotad.page.settings import PageSettings
from quotad.policy.addresses import parse_address

SHORTEST_TOKEN = 16
_COOKIE = "quotad"
_LOGIN_LASTS = 12 * 3600
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; form-action 'self'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def _same(given: object, expected: str) -> bool:
    return hmac.compare_digest(str(given).encode(errors="replace"), expected.encode())


class Access:
    USER = web.RequestKey("user", str)

    def __init__(self, settings: PageSettings) -> None:
        self._settings = settings

    def _token(self) -> str:
        try:
            token = self._settings.token.reveal()
        except Unavailable as error:
            raise web.HTTPServiceUnavailable(text=f"page.token: {error}") from None
        if len(token) < SHORTEST_TOKEN:
            raise web.HTTPServiceUnavailable(text=f"page.token must have at least {SHORTEST_TOKEN} characters")
        return token

    def _sign(self, purpose: str, text: str) -> str:
        """So a new token logs everyone out."""
        return hmac.digest(self._token().encode(), f"{purpose} {text}".encode(errors="replace"), "sha256").hex()

    def csrf_token(self, user: str) -> str:
        return self._sign("form", user)

    def _user_of(self, request: web.Request) -> str | None:
        if proxy := self._settings.proxy:
            is_proxy = any(parse_address(request.remote or "::") in network for network in proxy.addresses)
            if not is_proxy or len(names := request.headers.getall(proxy.user_header, [])) != 1 or not names[0]:
                raise web.HTTPForbidden(text="come through the single-sign-on proxy")
            return names[0][:253].encode(errors="replace").decode()
        login, _, signature = request.cookies.get(_COOKIE, "").rpartition(".")
        ends, _, user = login.partition(".")
        return unquote(user) if _same(signature, self._sign("login", login)) and int(ends) > time.time() else None

    async def _log_in(self, request: web.Request) -> web.Response:
        form = await request.post()
        name, problem = str(form.get("name", "")).strip()[:100], None
        if name and _same(str(form.get("token", "")).strip(), self._token()):
            login = f"{int(time.time()) + _LOGIN_LASTS}.{quote(name, safe='', errors='replace')}"
            response = web.Response(status=303, headers={"Location": "."})
            is_secure = (self._settings.url or "").startswith("https:")
            # Lax, so that a link from an alert opens it logged in.
            cookie = f"{login}.{self._sign('login', login)}"
            response.set_cookie(_COOKIE, cookie, httponly=True, samesite="Lax", secure=is_secure, max_age=_LOGIN_LASTS)
            return response
        if request.method == "POST":
            problem = "That is not the token." if "token" in form else "Your login has ended, so nothing was done."
        return web.Response(text=render("login.html", problem=problem), content_type="text/html", status=403)

    @web.middleware
    async def guard(
        self, request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        is_form = request.method == "POST"
        if is_form and request.headers.get("Sec-Fetch-Site", "same-origin") != "same-origin":
            raise web.HTTPForbidden(text="that form came from another site")
        if (user := self._user_of(request)) is None:
            response: web.StreamResponse = await self._log_in(request)
        elif is_form and not _same((await request.post()).get("csrf"), self.csrf_token(user)):
            raise web.HTTPForbidden(text="that form did not come from this page; reload it")
        else:
            request[self.USER] = user
            response = await handler(request)
        response.headers.update(_HEADERS)
        return response
