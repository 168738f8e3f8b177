"""What all sections of the config share."""

from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        hide_input_in_errors=True,
    )


def _as_list(value: Any) -> Any:
    return [] if value is None else value if isinstance(value, list | tuple) else [value]


def _without_password(url: str) -> str:
    if urlsplit(url).password is not None:
        raise ValueError("holds a password, and settings are stored and logged; pass it in the environment")
    return url


OneOrMany = BeforeValidator(_as_list)
Fraction = Annotated[float, Field(ge=0, le=1)]
Url = Annotated[str, AfterValidator(_without_password)]
