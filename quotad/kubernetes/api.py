"""The API server. lightkube finds it and keeps the token fresh; its own watch asks for no bookmarks."""

import json
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from typing import Any

import httpx2
from lightkube import KubeConfig
from lightkube.config.client_adapter import AsyncClient, ConnectionParams
from lightkube.core.exceptions import ConfigError

from quotad.errors import Refused
from quotad.outbound.retrying import Unavailable

PAGE = 100
_WATCH_SECONDS = 300

Object = dict[str, Any]


class _Expired(Exception):
    """The server has forgotten that version, or that page."""


@contextmanager
def _reaching() -> Iterator[None]:
    try:
        yield
    except (httpx2.HTTPError, OSError, ConfigError, json.JSONDecodeError) as error:
        raise Unavailable(f"the API server cannot be reached ({type(error).__name__})") from None


def _check(status: int, what: str) -> None:
    if status == 410:
        raise _Expired
    if status >= 300:
        advice = "; check quotad's RBAC" if status in (401, 403) else ""
        raise Unavailable(f"the API server answered {status} to {what}{advice}")


async def _lines(response: httpx2.Response) -> AsyncIterator[bytes]:
    """httpx also breaks lines at U+0085, which any pod can have in an annotation."""
    rest = b""
    async for chunk in response.aiter_bytes():
        *whole, rest = (rest + chunk).split(b"\n")
        for line in whole:
            yield line


class Api:
    def __init__(self) -> None:
        try:
            config = KubeConfig.from_env().get()
        except ConfigError as error:
            raise Refused(f"no way to the API server: {error}; run in a pod, or set KUBECONFIG") from None
        assert config
        self.namespace = config.namespace
        self._client = AsyncClient(config, ConnectionParams(trust_env=False))
        self.aclose = self._client.aclose

    async def call(self, method: str, path: str, body: Object | None = None, **query: Any) -> Object | None:
        """None if the object is gone or, for a POST, is there already."""
        with _reaching():
            # Only the core types merge lists, such as a pod's conditions, by key.
            merge = "strategic-merge" if path.startswith("/api/") else "merge"
            headers = {"Content-Type": f"application/{merge}-patch+json"} if method == "PATCH" else None
            response = await self._client.request(method, path, json=body, params=query, headers=headers)
            if response.status_code == (409 if method == "POST" else 404):
                return None
            _check(response.status_code, f"{method} {path}")
            return dict(response.json())

    async def pods_on(self, node: str) -> tuple[list[Object], str]:
        """With the version at which they were listed."""
        pods: list[Object] = []
        query = {"fieldSelector": f"spec.nodeName={node}", "limit": PAGE}
        while True:
            try:
                page = await self.call("GET", "/api/v1/pods", None, **query)
            except _Expired:
                return await self.pods_on(node)
            assert page
            pods += page["items"]
            if not page["metadata"].get("continue"):
                return pods, page["metadata"]["resourceVersion"]
            query["continue"] = page["metadata"]["continue"]

    async def watch_pods(self, node: str, version: str, on_change: Callable[[str, Object], None]) -> None:
        """From a version, for as long as the server has it. Then it is time to list again."""
        query = {"fieldSelector": f"spec.nodeName={node}", "watch": "1", "allowWatchBookmarks": "true"}
        # A connection that died silently ends at the second of these.
        query["timeoutSeconds"], timeout = str(_WATCH_SECONDS), httpx2.Timeout(10, read=_WATCH_SECONDS + 10)
        try:
            while True:
                with _reaching():
                    params = query | {"resourceVersion": version}
                    async with self._client.stream("GET", "/api/v1/pods", params=params, timeout=timeout) as response:
                        _check(response.status_code, "a watch on pods")
                        async for line in _lines(response):
                            event = json.loads(line)
                            if event["type"] == "ERROR":
                                _check(event["object"]["code"], "a watch on pods")
                            version = event["object"]["metadata"]["resourceVersion"]
                            if event["type"] != "BOOKMARK":
                                on_change(event["type"], event["object"])
        except _Expired:
            return
