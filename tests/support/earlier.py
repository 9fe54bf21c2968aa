"""Inputs of every form that hold the same pictures, for the tests of what goes on from a job's results."""

import base64

from shardgen.engine import output_processor
from support.jobs import put, write_shard
from support.media import encoded, picture
from support.tars import write_tar

# The second is damaged, so that the ok rows are not simply the first ones.
PICTURES = [encoded(picture(0)), b"\x89PNG\r\n\x1a\n cut off", encoded(picture(2)), encoded(picture(3))]
GOOD = [0, 2, 3]
NOTES = [f"note {number}" for number in range(4)]
FORMS = ["folder", "cell", "struct", "path", "url", "messages", "inline", "tar", "imagefolder"]


def write_input(form, tmp_path, web):
    """Writes tmp_path/in, with a column `note`, and returns the settings that a job needs for it."""
    folder, files = tmp_path / "in", {f"{number}.png": data for number, data in enumerate(PICTURES)}
    template = {"prompt_template": "First {note}"}
    if form == "folder":
        put(folder, files | {f"{number}.json": f'{{"note": "{note}"}}' for number, note in enumerate(NOTES)})
        return template
    if form == "cell":
        write_shard(folder / "a.parquet", photo=PICTURES, note=NOTES, uid=[10, 11, 12, 13])
        return template | {"image_column": "photo", "id_column": "uid"}
    if form == "struct":
        cells = [{"bytes": data, "path": name} for name, data in files.items()]
        own = {"prompt": NOTES, "system": ["Be a pirate"] * 4, "max_new_tokens": [9] * 4}
        write_shard(folder / "a.parquet", image=cells, note=NOTES, **own)
        return {}
    if form == "path":
        put(tmp_path / "far", files)
        put(folder, {"a.csv": "photo,note\n" + "".join(f"../far/{n}.png,{note}\n" for n, note in enumerate(NOTES))})
        return template | {"image_column": "photo", "media_root": [str(tmp_path / "far")]}
    if form == "url":
        web.files |= {f"/{name}": data for name, data in files.items()}
        write_shard(folder / "a.parquet", url=[f"{web.url}/{name}" for name in files], note=NOTES)
        return template | {"image_column": "url", "allow_host": [web.host]}
    if form in ("messages", "inline"):
        put(folder / "pictures", files if form == "messages" else {})
        inline = [f"data:image/png;base64,{base64.b64encode(data).decode()}" for data in PICTURES]
        urls = inline if form == "inline" else [f"pictures/{name}" for name in files]
        parts = [[{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "First"}] for url in urls]
        system = {"role": "system", "content": "Be a pirate"}
        rows = [{"messages": [system, {"role": "user", "content": own}]} for own in parts]
        put(folder, {"a.jsonl": [row | {"note": note} for row, note in zip(rows, NOTES, strict=True)]})
        return {}
    if form == "tar":
        members = [
            member
            for number, note in enumerate(NOTES)
            for member in ((f"{number}.png", PICTURES[number]), (f"{number}.json", f'{{"note": "{note}"}}'.encode()))
        ]
        write_tar(folder / "a.tar", members)
        return template
    rows = [{"file_name": name, "note": note} for name, note in zip(files, NOTES, strict=True)]
    put(folder, files | {"metadata.jsonl": rows})
    return template


def complete(folder):
    """A tiny model never ends by itself, but a choice is a complete answer."""
    return {"model": folder, "choice": list("abcdef")}


def first_job(job, smolvlm_folder, monkeypatch):
    """For a fixture that runs a job which must succeed."""
    monkeypatch.setattr(output_processor, "MIN_CHOICE_MASS", 0)  # a tiny model cares for no choice

    def run(**settings):
        outcome = job(**complete(smolvlm_folder) | settings)
        assert outcome.code == 0, outcome.end
        return outcome

    return run
