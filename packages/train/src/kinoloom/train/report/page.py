import jinja2

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, "templates"), autoescape=True, trim_blocks=True
)


def render(template: str, **values: object) -> str:
    """Text from a dataset may hold half of a surrogate pair, which UTF-8 cannot."""
    return _TEMPLATES.get_template(template).render(**values).encode(errors="replace").decode()
