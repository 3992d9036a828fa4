"""`Model`, its inputs and their domains. `jppv.extend` makes it public."""

from .abilities import future_data, graph_of, needs_fit
from .inputs import Inputs, Spec, inputs_of, is_valid, substitute, validate
from .keywords import Concrete, KeywordInputs, KeywordModel, Static, as_input, as_keywords
from .model import CLOSED_FORM, Conditions, Context, Model, Outcome, require_model
from .varying import ONE_POINT, Corner, Varying, position_name, rows
