from dataclasses import dataclass

from worker.settings.declare import setting


@dataclass(frozen=True)
class MessageSettings:
    """Reading tickets and writing labels"""

    max_value_bytes: int = setting(1 << 20, "Refuse a larger value.", minimum=1)
