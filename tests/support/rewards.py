from infra.serving.waits import Waits
from reward_workers.hosting.loading import Spec, load_reward
from reward_workers.hosting.styles import Item


def load(use, **kwargs):
    """A sync reward in this process, as a function of its samples."""
    style = load_reward(Spec(use, kwargs), Waits(), print).style
    return lambda *samples: style.call([Item(sample) for sample in samples])
