"""The module names under which pickles of formats 1 to 5 look for the table models."""

import sys

from ..tables import classifier, regressor

sys.modules.update({f"{__name__}.classifier": classifier, f"{__name__}.regressor": regressor})
