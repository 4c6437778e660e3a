from models.errors import GyroscanError
from service.engine.errors import Unavailable


class NoHistory(GyroscanError):
    code = "no_history"

    def __init__(self, message: str = "no history is kept: set GYROSCAN_HISTORY") -> None:
        super().__init__(message)


class NotKept(GyroscanError):
    """There is no such record, or it has no image."""

    code = "not_kept"


class HistoryUnavailable(Unavailable):
    code = "history_unavailable"
