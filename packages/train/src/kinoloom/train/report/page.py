import jinja2

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, "templates"), autoescape=True, trim_blocks=True
)


def render(template: str, **values: object) -> str:
    """Fill a template. Half of a surrogate pair, which a dataset may hold and UTF-8 cannot, becomes "?"."""
    return _TEMPLATES.get_template(template).render(**values).encode(errors="replace").decode()
