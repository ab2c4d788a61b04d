"""Joins an exported adapter to its base model, as PEFT does for a user, so that it can be scored."""

import json
import shutil
from functools import partial
from pathlib import Path

from cite_megatron.errors import DamagedError, InputError, UnsupportedError
from cite_megatron.folders.cache import cached
from cite_megatron.folders.digests import checksum, digest, fingerprint
from cite_megatron.folders.results import MANIFEST, kind_of, read_manifest, staged, write_manifest
from cite_megatron.pretrained.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Pretrained
from cite_megatron.pretrained.network import auto_class, in_transformers
from cite_megatron.reading import EDITED, Reading
from cite_megatron.run.base import model_files, open_tokenizer


def merged_adapter(model: str) -> str:
    """`model` itself, unless it is a folder that `export --adapter` wrote. That is merged into the cache."""
    path = Path(model)
    if kind_of(path) != "export" or not (path / ADAPTER_CONFIG).exists():
        return model
    manifest = read_manifest(path, "export")
    try:
        config = json.loads((path / ADAPTER_CONFIG).read_bytes())
        name = "@".join(filter(None, [config["base_model_name_or_path"], config.get("revision")]))
    except (ValueError, KeyError, TypeError):
        raise DamagedError(f"{path / ADAPTER_CONFIG}: damaged; export the adapter again") from None
    advice = f"{path} needs its base model; name that in {ADAPTER_CONFIG}, or give the run"
    try:
        base = Pretrained.open(name)
        weights = base.fingerprint()
    except InputError as error:
        raise InputError(f"{advice} ({error})") from None
    if manifest.get("base_fingerprint") not in (None, weights):
        raise InputError(f"{advice} ({name} is another model)")
    files = [*base.companion_files(), *(path / own for own in (ADAPTER_CONFIG, ADAPTER_WEIGHTS, MANIFEST))]
    key = fingerprint([weights, {file.name: digest(file) for file in files}])
    return str(cached("exports", key, partial(_merge, path, base)))


def _merge(adapter: Path, base: Pretrained, entry: Path) -> None:
    import transformers

    if not transformers.utils.is_peft_available():
        raise UnsupportedError(
            f"{adapter}: is an adapter; run `pip install peft` to apply it, or give the run"
        )
    import peft

    manifest = read_manifest(adapter, "export")
    reading = Reading.read(adapter, manifest)
    if manifest.get("files", {}).get(ADAPTER_WEIGHTS) not in (None, checksum(adapter / ADAPTER_WEIGHTS)):
        reading, manifest = reading.joined(Reading(unknown=(EDITED,))), manifest | {"arm": None, "seed": None}
    with staged(entry, "model") as folder:
        for name in model_files(base, open_tokenizer(base.folder)):
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(base.folder / name, folder / name)
        with in_transformers(f"{adapter}: PEFT cannot apply it to {base.name}"):
            config = transformers.AutoConfig.from_pretrained(base.folder, trust_remote_code=False)
            network = auto_class(config).from_pretrained(
                base.folder, dtype="float32", use_safetensors=True, trust_remote_code=False
            )
            adapted = peft.PeftModel.from_pretrained(network, adapter, torch_device="cpu")
            adapted.merge_and_unload().save_pretrained(folder)
        files = {file.name: checksum(file) for file in sorted(folder.glob("*.safetensors"))}
        told = ("base_model", "arm", "seed", "data", "settings", "versions", "tokens", "steps", "loss_change")
        facts = {key: manifest[key] for key in (*told, "heldout") if key in manifest}
        facts |= {
            "fingerprint": entry.name,
            "dtype": "float32",
            "files": files,
            "reading": reading.write(folder),
        }
        write_manifest(folder, "model", {"base_model": base.name, **facts})
