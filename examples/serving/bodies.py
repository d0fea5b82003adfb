"""Reading a request. FastAPI would read a body of any size, and repeat bad input in its errors."""

import contextlib

from fastapi import HTTPException
from pydantic import BaseModel, ConfigDict, ValidationError
from starlette.requests import ClientDisconnect

MAX_BYTES = 1 << 20
MAX_CHARACTERS = 32_768  # in one text, which bounds the time that tokenizing it holds the loop


class Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    @classmethod
    async def read(cls, request):
        _check_size(int(request.headers.get("content-length", 0)))
        body = bytearray()
        with contextlib.suppress(ClientDisconnect):
            async for chunk in request.stream():
                body += chunk
                _check_size(len(body))  # a chunked body declares no length
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"])) or "body"
            raise HTTPException(422, f"{place}: {first['msg']}.") from None


def _check_size(size):
    if size > MAX_BYTES:
        raise HTTPException(413, f"body: It is over {MAX_BYTES} bytes. Split the request.")
