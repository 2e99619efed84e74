"""Live transcription over a WebSocket, in OpenAI's Realtime protocol."""

import asyncio
import json
import secrets
import time
from base64 import b64decode
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from itertools import count
from typing import Any

import numpy as np
from starlette.websockets import WebSocket, WebSocketDisconnect

from deployments import metrics
from deployments.api import bodies
from deployments.api.responses import problem_of
from deployments.api.session import Session
from engines.errors import EmptyCommitError, InputError, OverloadedError
from engines.live.conversation import Conversation, Setup
from engines.live.detector import Detector
from engines.live.turn import Transcriber
from engines.options import Options
from engines.transcript import Transcript

type Choose = Callable[[str, Options], Transcriber]
"""Raises if the model is not served, or lacks an option."""

_MOST_WAITING_BYTES = 32 << 20
"""Of messages that have come and are yet to be dealt with: over 8 minutes of 24 kHz PCM."""
_BYTES_A_MESSAGE = 100
_MOST_JOINED_APPENDS = 64
_IDLE_SECONDS = 600
_FLOODED = "Audio came far faster than it could be transcribed, and the rest was not taken. Send it as a file."
_TEXT = "conversation.item.input_audio_transcription"
_TRY_AGAIN_LATER, _POLICY_VIOLATION = 1013, 1008


class Events:
    """What the server sends. It is the audience of a `Conversation`."""

    def __init__(self, socket: WebSocket) -> None:
        self._socket = socket
        self.id, self.model, self.logprobs = secrets.token_hex(8), metrics.NO_MODEL, False
        self._committed_at: dict[int, float] = {}
        self._numbers = count(1)
        self._previous: str | None = None

    async def send(self, type: str, **fields: Any) -> None:
        event = json.dumps({"type": type, "event_id": f"event_{self.id}_{next(self._numbers)}", **fields})
        with suppress(WebSocketDisconnect, RuntimeError):  # The client has left, as the reader will find.
            await self._socket.send_text(event)

    async def error(self, error: Exception, event_id: object = None) -> None:
        cause = {"event_id": event_id if isinstance(event_id, str) else None}
        await self.send("error", error=problem_of(error).model_dump() | cause)

    async def started(self, turn: int, seconds: float) -> None:
        await self.send("input_audio_buffer.speech_started", item_id=self._item(turn), audio_start_ms=_ms(seconds))

    async def stopped(self, turn: int, seconds: float) -> None:
        await self.send("input_audio_buffer.speech_stopped", item_id=self._item(turn), audio_end_ms=_ms(seconds))

    async def committed(self, turn: int) -> None:
        self._committed_at[turn] = time.perf_counter()
        previous, self._previous = self._previous, self._item(turn)
        await self.send("input_audio_buffer.committed", item_id=self._previous, previous_item_id=previous)
        item = {"id": self._previous, "type": "message", "role": "user", "content": [{"type": "input_audio"}]}
        await self.send("conversation.item.added", item=item, previous_item_id=previous)

    async def delta(self, turn: int, part: Transcript, is_first: bool) -> None:
        fields = bodies.TextDelta.of(part, self.logprobs, is_first).model_dump(exclude={"type"}, exclude_none=True)
        await self._about(turn, "delta", **fields)

    async def completed(self, turn: int, transcript: Transcript) -> None:
        metrics.record_transcript(self.model, transcript, time.perf_counter() - self._committed_at.pop(turn))
        body = bodies.Transcription.of(transcript, self.logprobs, usage=bodies.Usage(seconds=transcript.duration))
        fields = body.model_dump(exclude_none=True)
        await self._about(turn, "completed", transcript=fields.pop("text"), **fields)

    async def failed(self, turn: int, error: Exception) -> None:
        self._committed_at.pop(turn, None)
        await self._about(turn, "failed", error=problem_of(error).model_dump())

    async def _about(self, turn: int, what: str, **fields: Any) -> None:
        await self.send(f"{_TEXT}.{what}", item_id=self._item(turn), content_index=0, **fields)

    def _item(self, turn: int) -> str:
        return f"item_{self.id}_{turn}"


class Connection:
    """Messages are read as they come, since Serve would hold any number of them, and dealt with in order."""

    def __init__(self, socket: WebSocket, choose: Choose) -> None:
        self._socket, self._choose = socket, choose
        self._events = Events(socket)
        self._session = Session(id=f"sess_{self._events.id}")
        self._decode = self._session.audio.input.format.decoder()
        self._inbox: asyncio.Queue[str | bytes | Exception] = asyncio.Queue()
        self._waiting_bytes = 0
        self._unheard: list[np.ndarray] = []

    async def run(self, place: AbstractContextManager[object], detector: Detector) -> None:
        await self._socket.accept("realtime" if "realtime" in self._socket.scope.get("subprotocols", []) else None)
        model = self._socket.query_params.get("model") or self._session.audio.input.transcription.model
        with ExitStack() as held:
            try:
                held.enter_context(place)
                setup = self._update({"audio": {"input": {"transcription": {"model": model}}}})
            except (InputError, OverloadedError) as error:
                if isinstance(error, OverloadedError):
                    metrics.count_refusal(metrics.NO_MODEL, "overloaded")
                await self._refuse(error)
                return
            await self._events.send("session.created", session=self._session.model_dump())
            try:
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(self._read())
                    await self._answer(Conversation(setup, detector, self._events, tasks))
            except* WebSocketDisconnect:
                pass

    async def _read(self) -> None:
        is_full = False
        while (message := await self._socket.receive())["type"] != "websocket.disconnect":
            if not is_full:  # Once it has been, nothing more is taken, so that the audio has no hole.
                data = message.get("text") or message.get("bytes") or ""
                self._waiting_bytes += len(data) + _BYTES_A_MESSAGE
                is_full = self._waiting_bytes > _MOST_WAITING_BYTES
                self._inbox.put_nowait(OverloadedError(_FLOODED) if is_full else data)
        raise WebSocketDisconnect

    async def _answer(self, conversation: Conversation) -> None:
        while not isinstance(data := await self._next(), Exception):
            self._waiting_bytes -= len(data) + _BYTES_A_MESSAGE
            event: dict[str, Any] = {}
            try:
                await self._obey(event := _parsed(data), conversation)
            except InputError as error:
                await self._events.error(error, event.get("event_id"))
            if self._inbox.empty() or len(self._unheard) >= _MOST_JOINED_APPENDS:
                await self._pass_on(conversation)
        await self._pass_on(conversation)
        await conversation.finish()
        await self._refuse(data)
        raise WebSocketDisconnect

    async def _next(self) -> str | bytes | Exception:
        """A message, or why the session is to end."""
        try:
            async with asyncio.timeout(_IDLE_SECONDS):
                return await self._inbox.get()
        except TimeoutError:
            return InputError(f"No message has come for {_IDLE_SECONDS} s.")

    async def _refuse(self, error: Exception) -> None:
        await self._events.error(error)
        await self._socket.close(_POLICY_VIOLATION if isinstance(error, InputError) else _TRY_AGAIN_LATER)

    async def _pass_on(self, conversation: Conversation) -> None:
        """Appends that have queued up go as one, or a client that sends 20 ms at a time could never catch up."""
        if self._unheard:
            samples, self._unheard = np.concatenate(self._unheard), []
            await conversation.append(samples)

    async def _obey(self, event: dict[str, Any], conversation: Conversation) -> None:
        if event.get("type") == "input_audio_buffer.append":
            self._unheard.append(self._decode(_audio_of(event)))
            return
        await self._pass_on(conversation)
        match event.get("type"):
            case "input_audio_buffer.commit":
                if not await conversation.commit():
                    raise EmptyCommitError("There has been no audio since the last commit.")
            case "input_audio_buffer.clear":
                conversation.clear()
                await self._events.send("input_audio_buffer.cleared")
            case "session.update":
                conversation.setup = self._update(event.get("session"))
                await self._events.send("session.updated", session=self._session.model_dump())
            case other:
                raise InputError(f"The event type {other!r:.80} is not supported in a transcription session.", "type")

    def _update(self, changes: object) -> Setup:
        """All of the changes, or none."""
        session = self._session.updated(changes)
        given, turns = session.audio.input, session.audio.input.turn_detection
        options = given.transcription.options()
        transcriber = self._choose(given.transcription.model, options)
        if given.format != self._session.audio.input.format:
            self._decode = given.format.decoder()
        self._session, self._events.logprobs = session, bool(session.include)
        self._events.model = transcriber.abilities.model
        return Setup(transcriber, options, turns.chunking() if turns else None)


def _parsed(data: str | bytes) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(event := json.loads(data), dict):
            return event
    raise InputError("A message must be a JSON object. Audio goes in the base64 field of input_audio_buffer.append.")


def _audio_of(event: dict[str, Any]) -> bytes:
    try:
        return b64decode(event["audio"], validate=True)
    except (KeyError, TypeError, ValueError):
        raise InputError("audio must be a string of base64.", "audio") from None


def _ms(seconds: float) -> int:
    return round(seconds * 1000)
