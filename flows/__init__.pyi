from .api import run as run
from .configuring import load_config as load_config
