from . import sandbox as sandbox
from .data.sources import read_problems as read_problems
from .runs.results import Round as Round
from .runs.results import RunResult as RunResult
from .runs.results import open_run as open_run
from .searching import OpenSearcher as OpenSearcher
from .searching import open_searcher as open_searcher
