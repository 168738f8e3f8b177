from .api import run as run
from .recipes.configuring import load_config as load_config
