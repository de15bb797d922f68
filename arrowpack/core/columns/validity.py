"""Refusing Arrow data that would make a kernel read outside its buffers."""

import pyarrow as pa

from arrowpack.errors import InvalidValueError


def check_buffers(data: pa.Table | pa.Array, full: bool = False) -> None:
    """Check that buffers are as long as they claim. `full` reads every offset and string too."""
    try:
        data.validate(full=full)
    except (pa.ArrowInvalid, pa.ArrowIndexError) as error:
        raise InvalidValueError(f"The Arrow data is damaged: {error}") from None
