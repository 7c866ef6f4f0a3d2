"""What `train init` fits to a dataset for any policy: the relative actions, and a warning about the state."""

from kinoloom.data_io.stats import action_layout

from ..data.filling import Filling

_STATE_PER_ACTION = 2
"""A robot's own state seldom has more numbers for each action than a position and a velocity."""


def fill_policy(filling: Filling) -> None:
    """Write out the relative actions, by name where they have names, so that the user can check them."""
    dataset, template = filling.dataset, filling.template
    layout = action_layout(dataset)
    names, count = layout.action_names, len(layout.partners)
    is_named = len(set(names)) == count
    template.set(
        "actions.relative",
        [names[dimension] if is_named else dimension for dimension in layout.relative],
        f"The actions that are targets for the state, {len(layout.relative)} of {count}, are learned as "
        "differences from it.",
    )
    widest = max(dataset.state_columns, key=filling.width, default=None)
    if widest is not None and filling.width(widest) > _STATE_PER_ACTION * count:
        template.set(
            "data.state",
            dataset.state_columns,
            f"{filling.width(widest)} numbers for {count} actions may be more than the robot can measure, "
            f'such as an object\'s pose. If so, slice data.state, as in ["{widest}[0:{count}]"].',
        )
