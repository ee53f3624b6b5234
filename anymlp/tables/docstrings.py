"""The parts of docstrings that TabularClassifier and TabularRegressor share."""

from ..estimators.docstrings import INPUT_ATTRIBUTES, PREDICTION_ERRORS, shared_text

_TABLE_METHOD = """\
Numbers and dates get a piecewise-linear encoding (Gorishniy et al. 2022), and categories a one-hot or
target encoding (Micci-Barreca 2001). Five to seven networks with different settings are trained, each with
one member for each cross-validation fold, and blended by greedy ensemble selection (Caruana et al. 2004).
"""

_TABLE_PARAMETERS = """\
time_limit : float, optional
    The seconds that `fit` may take. Training is shortened to fit, but reading the table and compiling
    are not. Without it, a seeded fit repeats exactly.
effort : float, default 1
    Buys accuracy with time, up to 100: 3 trains more and larger networks, for about twice as long.
    Below 1 a fit is quicker and rougher.
members : int, optional
    The number of cross-validation folds, at least 2. By default it is 8, or 4 from 20,000 rows on. Each
    network has a member for each fold, which trains on the other folds. In `anymlp.MLP`, by contrast,
    `members` is only the size of an ensemble.
cv : int, splitter or list of (train, test), optional
    How to hold rows out, so that they are as new to the model as future rows will be: a scikit-learn
    splitter such as `GroupKFold()` or `TimeSeriesSplit()`, or a number of folds in place of `members`.
    By default the folds are random and stratified.
backend : str, default "numpy"
    The array library to train on, such as "numpy" or "cupy". Results are always NumPy arrays.
random_state : int, RandomState or Generator, optional
    Fixes the folds, the initial weights, the batches and dropout.
progress : bool, optional
    Whether to show a bar. By default only long fits do, on a terminal or in a notebook."""

_TABLE_ATTRIBUTES = f"""\
feature_importances_ : ndarray of shape (n_features_in_,)
    How much the loss on held-out rows rises when each column is shuffled, as shares that add up to 1. A
    column that does not help has 0.
columns_ : dict
    How each column was read, by its name or index: "numbers", "durations", "times",
    "times with a zone", "categories" or "unused".
networks_ : list of anymlp.MLP
    The networks in the blend. They take the encoded inputs, not the table.
{INPUT_ATTRIBUTES}"""

with_shared_text = shared_text(
    table_method=_TABLE_METHOD,
    table_parameters=_TABLE_PARAMETERS,
    table_attributes=_TABLE_ATTRIBUTES,
    table_X="""\
X : DataFrame, array-like or list of dict, of shape (n_samples, n_features)
    The table. Named columns are matched by name. Extra ones are ignored, and unused ones may be absent.""",
    table_errors=f"""{PREDICTION_ERRORS}
    If a used column is absent or now holds another kind of value.""",
)
