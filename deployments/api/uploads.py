"""Receives a request's form, within the limit on its size."""

import mmap
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import numpy as np
from fastapi import Request
from starlette.datastructures import UploadFile
from starlette.types import Message

from deployments.api.forms import AudioForm
from engines.audio.container import Upload
from engines.errors import InputError, TooLargeError

_MAPPED_BYTES = 1 << 20


@asynccontextmanager
async def received(request: Request, most_mb: float) -> AsyncIterator[tuple[AudioForm, Upload]]:
    """A large upload lies in a temporary file that has no name, so nothing can be left on disk."""

    size = 0

    def check(size: int) -> None:
        if size > most_mb * 2**20:
            raise TooLargeError(f"The upload is over the limit of {most_mb:g} MB (limits.upload_mb).", "file")

    async def counted() -> Message:
        nonlocal size
        message = await request.receive()
        size += len(message.get("body", b""))
        check(size)
        return message

    for key in request.query_params:
        if (name := key.partition("[")[0]) in AudioForm.model_fields:
            raise InputError(f"{name} goes in the multipart form, not in the URL.", name)
    check(int(request.headers.get("content-length", 0)))
    async with Request(request.scope, counted).form() as fields:
        form = AudioForm.parse(fields)
        yield form, Upload(_bytes(form.file), form.file.filename or "")


def _bytes(upload: UploadFile) -> np.ndarray:
    if (upload.size or 0) < _MAPPED_BYTES:
        return np.frombuffer(upload.file.read(), np.uint8)
    return np.frombuffer(mmap.mmap(upload.file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
