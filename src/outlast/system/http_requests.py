"""Sending one HTTP request through this machine's proxies, and trusting this machine's certificates."""

import ssl
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from urllib.request import getproxies, proxy_bypass

import httpx2

_DEFAULT_HEADERS = {"User-Agent": "outlast", "Accept-Encoding": "identity"}


@contextmanager
def send_request(
    method: str, url: str, headers: Mapping[str, str], body: bytes | Iterator[bytes] | None, timeout_seconds: float
) -> Iterator[httpx2.Response]:
    """Send a request, and yield the response before its body has been read. An iterator's bytes are streamed.

    A redirect is returned like any other response, and is never followed. `timeout_seconds` limits each silence, and
    not the whole exchange. A failure raises `httpx2.RequestError`, or `httpx2.InvalidURL`.
    """
    timeout = httpx2.Timeout(timeout_seconds).as_dict()
    request = httpx2.Request(
        method, url, headers={**_DEFAULT_HEADERS, **headers}, content=body, extensions={"timeout": timeout}
    )
    # The transport is used without an `httpx2.Client`, which would log the URL. A webhook's URL can be a secret.
    with _transport_for(request.url) as transport, closing(transport.handle_request(request)) as response:
        yield response


def _transport_for(url: httpx2.URL) -> httpx2.HTTPTransport:
    """Return a transport that heeds `https_proxy`, `no_proxy`, `SSL_CERT_FILE` and their like, as Python's own does."""
    proxy = _proxy_for(url)
    # Loading the system's certificates takes longer than a whole request on a local network, so plain HTTP gets a
    # context that trusts nobody.
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if url.scheme == "https":
        tls = ssl.create_default_context()
    try:
        return httpx2.HTTPTransport(verify=tls, proxy=proxy)
    except (ImportError, ValueError, httpx2.InvalidURL):
        # The original error may quote the proxy's URL, with its password.
        raise httpx2.ProxyError(f"{url.scheme}_proxy must be an http:// or https:// URL") from None


def _proxy_for(url: httpx2.URL) -> str | None:
    proxy = getproxies().get(url.scheme)
    if not proxy or proxy_bypass(url.netloc.decode()):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"
