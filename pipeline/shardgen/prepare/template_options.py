"""Checking `--template-option`. A template would ignore a variable that it does not use."""

from collections.abc import Collection

import jinja2
import jinja2.meta

from shardgen.errors import BadJobError, suggestion

SET_BY_US = {
    "enable_thinking": "use --thinking",
    **dict.fromkeys(("messages", "add_generation_prompt", "raise_exception", "strftime_now"), "leave it out"),
}


def check_template_options(names: Collection[str], template: str) -> None:
    from transformers.utils.chat_template_utils import _compile_jinja_template

    environment: jinja2.Environment = _compile_jinja_template(template).environment  # with transformers' own tags
    known = jinja2.meta.find_undeclared_variables(environment.parse(template)) - SET_BY_US.keys()
    for name in names:
        if name in SET_BY_US:
            raise BadJobError(f"template option {name} is set by shardgen; {SET_BY_US[name]}")
        if name not in known:
            hint = suggestion(name, known) or f"; it has {', '.join(sorted(known)) or 'none'}"
            raise BadJobError(f"the model's chat template has no variable {name} (--template-option){hint}")
