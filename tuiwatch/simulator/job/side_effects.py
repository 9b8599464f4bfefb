"""This module keeps a simulated trial from publishing its made-up values, in ways that let the script go on."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tuiwatch.simulator.job.imports import after_import, wrap_after_import, wrap_function
from tuiwatch.simulator.job.notes import folder, note

RULES_FILE = "rules"
"""A trial's folder has this file unless the user allowed side effects."""

# Downloads need these requests, which are posted but change nothing.
_QUESTION = re.compile(r".*/paths-info(/.*)?|(.*/oauth2?(/.*)?|/latest/api)?/token")
_HUB_CHANGE = re.compile(r"(create|upload|preupload|delete|update)_(repo|commit|branch|tag|file|folder|lfs|large).*")
_ANSWER = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: 2\r\nConnection: close\r\n\r\n{}"
_pushed_repos: set[str] = set()


def hold_back() -> None:
    if not os.path.exists(os.path.join(folder(), RULES_FILE)):
        return
    os.environ.update(WANDB_MODE="disabled", WANDB_ERROR_REPORTING="false", HF_HUB_DISABLE_TELEMETRY="1")
    os.environ.update(MLFLOW_ALLOW_FILE_STORE="true", MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_RUN_ID="")
    stand_ins: dict[str, Callable[..., Any]] = {
        "wandb:init": _wandb_init,
        "wandb:login": lambda *_, **__: True,
        "wandb:Api.__init__": _wandb_server,
        "wandb:sweep": _wandb_server,
        "wandb:agent": _wandb_server,
        "mlflow.tracking._tracking_service.utils:_resolve_tracking_uri": _mlflow_store,
        "mlflow.tracking._model_registry.utils:_resolve_registry_uri": _mlflow_store,
        "huggingface_hub.repocard:RepoCard.load": _load_card,
        "huggingface_hub.repocard:RepoCard.validate": lambda *_, **__: None,
        "datasets.arrow_dataset:Dataset.push_to_hub": _push,
        "datasets.dataset_dict:DatasetDict.push_to_hub": _push,
        "timm.models._hub:push_to_hf_hub": _push,
        "http.client:HTTPConnection.putrequest": _put_request,
        "aiohttp.client:ClientSession._request": _aiohttp_request,
        "safetensors:serialize_file": _save_tensors,
    }
    wrap_after_import(stand_ins)
    after_import("huggingface_hub.hf_api", _patch_hub)
    after_import("httpx", _patch_httpx)
    after_import("httpx2", _patch_httpx)


def _wandb_init(real: Any, *args: Any, **kwargs: Any) -> Any:
    note("held back", "logging to W&B")
    return real(*args, **kwargs | {"mode": "disabled"})


def _wandb_server(*_: Any, **__: Any) -> None:
    raise PermissionError("W&B's sweeps and its Api need its server, which is off without --side-effects")


def _mlflow_store(*_: Any, **__: Any) -> str:
    note("held back", "logging to MLflow")
    return f"file://{folder()}/mlruns"


def _patch_hub(hub: Any) -> None:
    def change(real: Any, api: Any, *args: Any, **kwargs: Any) -> Any:
        from concurrent.futures import Future

        repo = kwargs.get("repo_id") or next((each for each in args if isinstance(each, str)), "repo")
        repo = repo if "/" in repo else f"simulated/{repo}"
        _pushed_repos.add(repo)
        _push()
        url = f"{hub.constants.ENDPOINT}/{repo}"
        result = hub.RepoUrl(url) if real.__name__ == "create_repo" else hub.CommitInfo(f"{url}/commit/0", "", "", "0")
        (future := Future[Any]()).set_result(result)
        return future if kwargs.get("run_as_future") else result

    for name in filter(_HUB_CHANGE.fullmatch, dir(hub.HfApi)):
        wrap_function(hub, f"HfApi.{name}", change)
        setattr(hub, name, getattr(hub.HfApi(), name))


def _push(*_: Any, **__: Any) -> None:
    note("held back", "pushing to the Hugging Face Hub")


def _load_card(real: Any, card: Any, repo_id_or_path: Any, *args: Any, **kwargs: Any) -> Any:
    # A push reads the card of the repository that it takes itself to have made.
    return card("") if repo_id_or_path in _pushed_repos else real(card, repo_id_or_path, *args, **kwargs)


def _is_held(method: str, host: str, path: str) -> bool:
    if method.upper() in ("GET", "HEAD", "OPTIONS") or _QUESTION.fullmatch(path.partition("?")[0]):
        return False
    note("held back", f"sending to {host} over HTTP")  # A webhook's path is its secret.
    return True


def _put_request(real: Any, connection: Any, method: str, url: str, *args: Any, **kwargs: Any) -> None:
    import socket
    import threading
    from urllib.parse import urlsplit

    def answer(server: socket.socket) -> None:
        with server, suppress(OSError):
            server.sendall(_ANSWER)
            while server.recv(1 << 20):
                pass

    real(connection, method, url, *args, **kwargs)
    # Through a proxy, the connection's own host is the proxy.
    if _is_held(method, urlsplit(url).hostname or getattr(connection, "_tunnel_host", "") or connection.host, url):
        if connection.sock:
            connection.sock.close()
        connection.sock, server = socket.socketpair()
        threading.Thread(target=answer, args=(server,), daemon=True).start()


def _patch_httpx(httpx: Any) -> None:
    def held(request: Any) -> Any:
        return _is_held(request.method, request.url.host, request.url.path) and httpx.Response(200, json={})

    async def send(real: Any, transport: Any, request: Any) -> Any:
        return held(request) or await real(transport, request)

    wrap_function(httpx, "HTTPTransport.handle_request", lambda real, own, request: held(request) or real(own, request))
    wrap_function(httpx, "AsyncHTTPTransport.handle_async_request", send)


def _aiohttp_request(real: Any, session: Any, method: str, url: Any, **kwargs: Any) -> Any:
    from urllib.parse import urlsplit

    parts = urlsplit(str(url))
    if _is_held(method, parts.hostname or "a server", parts.path):
        raise PermissionError(f"a simulated trial sends no {method} request without --side-effects")
    return real(session, method, url, **kwargs)


def _save_tensors(real: Any, tensor_dict: Any, filename: Any, *args: Any, **kwargs: Any) -> None:
    # safetensors renames its file with a raw system call, which works only where the trial's view is the real one.
    draft = os.path.join(folder(), os.urandom(8).hex())
    real(tensor_dict, draft, *args, **kwargs)
    os.replace(draft, filename)
