"""What all sections of the config share."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, JsonValue

from mcts_core.plugins.finding import is_address

Own = TypeVar("Own", bound="Section")


class Section(BaseModel):
    """A group of settings. It cannot be changed, and refuses unknown keys."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        hide_input_in_errors=True,
    )

    def narrowed_to(self, own: type[Own]) -> Own:
        """These settings as an instance of one method's own class, which has only those that the method declares."""
        return own.model_construct(**{name: getattr(self, name) for name in own.model_fields})


def as_list(value: Any) -> Any:
    if value is None:
        return []
    return value if isinstance(value, list | tuple) else [value]


def _without_password(url: str) -> str:
    if urlsplit(url).password is not None:
        raise ValueError("holds a password, and settings are stored and logged; pass it in the environment")
    return url


OneOrMany = BeforeValidator(as_list)
Fraction = Annotated[float, Field(ge=0, le=1)]
Url = Annotated[str, AfterValidator(_without_password)]
Options = dict[str, JsonValue]
NAMES_CODE = "names code"  # the mark of a setting that may hold a plug-in's address
Plugin = Annotated[str, NAMES_CODE]


def one_of_or_address(built_in: Mapping[str, str]) -> AfterValidator:
    """For a setting that names one of our plug-ins or a user's. Nothing is imported yet."""

    def check(name: str) -> str:
        if name not in built_in and not is_address(name):
            raise ValueError(f"should be one of {', '.join(built_in)}, or your own, as file.py:name or module:name")
        return name

    return AfterValidator(check)
