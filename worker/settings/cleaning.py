from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Cleaning:
    """How text is cleaned before tokenizing. A trained model's folder holds its own rules."""

    html: bool = True
    drop_quotes: bool = False
