"""Receives a request's form, within the limit on its size."""

import asyncio
import logging
import mmap
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import numpy as np
from fastapi import Request
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.types import Message

from deployments.api.forms import AudioForm
from engines.audio.container import Upload
from engines.errors import InputError, TooLargeError

_MAPPED_BYTES = 1 << 20
_STALL_SECONDS = 60

logging.getLogger("python_multipart.multipart").disabled = True  # It quotes the bytes of a body that it cannot parse.

type Grow = Callable[[int], None]
"""Is told how many bytes of a request have come so far, and raises if there is no room for them."""


def declared_size(request: Request, most_mb: float) -> int:
    """0 if the body comes in chunks."""
    return _checked(int(request.headers.get("content-length", 0)), most_mb)


def _checked(size: int, most_mb: float) -> int:
    if size > most_mb * 2**20:
        raise TooLargeError(f"The upload is over the limit of {most_mb:g} MB (limits.upload_mb).", "file")
    return size


@asynccontextmanager
async def received(request: Request, most_mb: float, grow: Grow) -> AsyncIterator[tuple[AudioForm, Upload]]:
    """A large upload lies in a temporary file that has no name, so nothing can be left on disk."""

    size = 0

    async def counted() -> Message:
        nonlocal size
        try:
            async with asyncio.timeout(_STALL_SECONDS):  # Or a silent client would keep its place for good.
                message = await request.receive()
        except TimeoutError:
            raise HTTPException(408, f"Nothing of the upload came for {_STALL_SECONDS} seconds.") from None
        size += len(message.get("body", b""))
        grow(_checked(size, most_mb))
        return message

    for key in request.query_params:
        if (name := key.partition("[")[0]) in AudioForm.model_fields:
            raise InputError(f"{name} goes in the multipart form, not in the URL.", name)
    async with Request(request.scope, counted).form() as fields:
        form = AudioForm.parse(fields)
        yield form, Upload(_bytes(form.file), form.file.filename or "")


def _bytes(upload: UploadFile) -> np.ndarray:
    if (upload.size or 0) < _MAPPED_BYTES:
        return np.frombuffer(upload.file.read(), np.uint8)
    return np.frombuffer(mmap.mmap(upload.file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
