"""How a step of decoding gives up on a record. The decoder turns this into a Rejection."""


class RefusalError(Exception):
    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason
        self.detail = detail
