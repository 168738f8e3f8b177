"""The arguments that several commands share."""

from typing import Annotated

from cyclopts import Parameter

from flows.recipes.configuring import recipe_names

Settings = Annotated[list[str], Parameter(parse=False)]
Recipe = Annotated[
    str | None,
    Parameter(help=f"A YAML file, or one of: {', '.join(recipe_names())}. By default, what the run last ran with."),
]
Out = Annotated[str, Parameter(help="Where the run lives: a folder or s3://BUCKET/PREFIX.")]
RunAddress = Annotated[str, Parameter(help="A run: its folder or s3://BUCKET/PREFIX.")]
RoundAddress = Annotated[str, Parameter(help="A run (its best round), or RUN@ROUND.")]
Model = Annotated[str, Parameter(help="A run (its best round), RUN@ROUND, a model folder or a hub name.")]
AsJson = Annotated[bool, Parameter(name="--json", help="Print every figure as JSON.")]
Trust = Annotated[bool, Parameter(help="Run the plug-ins and commands that the run names, from its own copies too.")]
Overwrite = Annotated[bool, Parameter(help="Replace the file if it exists.")]
