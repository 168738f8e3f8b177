"""A run keeps a copy of its plug-ins, so that other machines can run them, and notices when one is edited."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from infra.machine.home import home
from infra.runs.ledger import Ledger
from infra.runs.manifest import Header, KeptPlugin
from mcts_core.config import Config
from mcts_core.config.readers import plugins_in, values_of
from mcts_core.errors import UserError
from mcts_core.plugins import finding, imports

FOLDER = "plugins"
CHECKSUM = "{}_checksum"  # stands among a stage's settings, beside the setting that names the plug-in
IMPORTS = "{}_imports"  # likewise, for the user's modules that it imports


def _addresses(config: Config) -> dict[str, str]:
    named = plugins_in(values_of(config))
    return {address: key for key, addresses in named.items() for address in addresses}


def _key(kept: KeptPlugin) -> str:
    return f"{FOLDER}/{kept['checksum']}/{Path(kept['file']).name}"


def stored(header: Header) -> dict[str, str]:
    """The key of each copy in the store, with its checksum."""
    return {_key(kept): kept["checksum"] for kept in header.get("plugins", {}).values()}


class KeptPlugins:
    """The copies that a run keeps of its plug-ins: users' files that its settings name."""

    def __init__(self, run: Ledger) -> None:
        self.run = run

    @property
    def _kept(self) -> dict[str, KeptPlugin]:
        return self.run.header.get("plugins", {})

    def keep(self, config: Config) -> dict[str, KeptPlugin]:
        """Store the source of the config's plug-ins, and return what the header should say of them."""
        kept = dict(self._kept)
        for address in _addresses(config):
            if (checksum := finding.checksum(address)) and (file := finding.source_file(address)):
                if address not in kept or kept[address]["checksum"] != checksum:
                    kept[address] = {"checksum": checksum, "file": str(file)}
                # On a machine that has only the run's copy, the modules are as they were recorded.
                if modules := kept[address].get("imports", {}) | imports.checksums(address):
                    kept[address] = kept[address] | {"imports": modules}
                self.run.store.write(_key(kept[address]), file.read_bytes())
        return kept

    def restore(self) -> dict[str, list[Path]]:
        """Let this process find each plug-in where it first was, or else in the run. Returns those places."""
        places = {}
        for address, kept in self._kept.items():
            in_place = self.run.store.local(_key(kept))
            copy = in_place or home() / _key(kept)
            if not (in_place or copy.exists()):
                copy.parent.mkdir(parents=True, exist_ok=True)
                with suppress(FileNotFoundError):  # the next start stores it again
                    self.run.store.download(_key(kept), copy)
            places[address] = [Path(kept["file"]), copy]
            finding.look_also_at(address, places[address])
        return places

    def stamp(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Add the checksums of the plug-ins that a stage's settings name.

        Those that the run has recorded come first, since all machines agree on them.
        """

        def checksum(address: str) -> str:
            return self._kept[address]["checksum"] if address in self._kept else finding.checksum(address) or ""

        def modules(address: str) -> dict[str, str]:
            return self._kept[address].get("imports", {}) if address in self._kept else imports.checksums(address)

        stamped = dict(settings)
        for key, addresses in plugins_in(settings).items():
            if (checksums := " ".join(map(checksum, addresses))).strip():
                stamped[CHECKSUM.format(key)] = checksums
            if any(imported := list(map(modules, addresses))):
                stamped[IMPORTS.format(key)] = imported
        return stamped

    def check(self, config: Config) -> None:
        """Raise `UserError` if this machine would run other code than the run is being advanced with."""
        self.restore()
        for address, key in _addresses(config).items():
            kept = self._kept.get(address)
            if kept and (change := _change(address, kept["checksum"], kept.get("imports", {}))):
                raise UserError(f"{key}: {change} while {self.run.address} ran; restore it")


def _change(address: str, checksum: str, modules: Mapping[str, str]) -> str | None:
    """Say how a plug-in differs from these checksums, or return None. A file that this machine lacks is no change."""
    if checksum and finding.checksum(address) not in (None, checksum):
        return f"the file of {address} has changed"
    now = imports.checksums(address) if modules else {}
    changed = [name for name, before in modules.items() if now.get(name, before) != before]
    return f"the module {changed[0]}, which {address} imports, has changed" if changed else None


def edited(settings: Mapping[str, Any]) -> dict[str, str]:
    """Say which plug-ins have been edited since a stage with these settings ran them, by setting."""
    found = {}
    for key, addresses in plugins_in(settings).items():
        checksums = settings.get(CHECKSUM.format(key), "").split(" ")
        modules = settings.get(IMPORTS.format(key)) or [{}] * len(addresses)
        for change in filter(None, map(_change, addresses, checksums, modules)):
            found[key] = f"{key} ({change})"
    return found
