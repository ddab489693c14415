"""The embedded model with classifier heads that were trained on a user's labels."""

from adjudge.models.learned.model import LearnedModel
from adjudge.models.learned.storage import is_learned_model_directory

__all__ = ["LearnedModel", "is_learned_model_directory"]
