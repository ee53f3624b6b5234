"""The parts of docstrings that MLPClassifier and MLPRegressor share."""

from ..estimators.docstrings import INPUT_ATTRIBUTES, PREDICTION_ERRORS, SAMPLE_WEIGHT, shared_text

_MLP_SUMMARY = """\
It has scikit-learn's arguments, defaults, methods and attributes, and adds scaling, dropout, more
activations and losses, Levenberg-Marquardt and GPUs.

It has no `save` method. Save the whole estimator with `pickle` or `joblib`. Or write its network alone,
with no pickle, by `network_.save(path)`: `anymlp.load` then returns an `anymlp.MLP`, which has the
scaling but no class labels."""

_MLP_PARAMETERS = """\
hidden_layer_sizes : int or sequence of int, default (100,)
    The number of units in each hidden layer.
activation : str, Activation or list, default "relu"
    The activation of the hidden layers: "identity", "logistic", "tanh", "relu", any other name that
    `anymlp.MLP` takes, an `anymlp.Activation`, or a list with one for each hidden layer.
solver : {"adam", "sgd", "lbfgs", "lm"}, default "adam"
    The optimizer: Adam (Kingma and Ba 2015), stochastic gradient descent, L-BFGS (Liu and Nocedal 1989),
    or Levenberg-Marquardt (Marquardt 1963). The last two use all rows in each step, and "lm" needs the
    squared error.
alpha : float or "evidence", default 0.0001
    The strength of the L2 penalty on the weights, in scaled units. It is divided by the batch size.
    With "lm", "evidence" sets it from the data (MacKay 1992).
batch_size : int or "auto", default "auto"
    The number of rows in a step of "adam" or "sgd". "auto" is 200, or all rows if there are fewer.
learning_rate : {"constant", "invscaling", "adaptive"}, default "constant"
    The learning-rate schedule of "sgd". "invscaling" divides `learning_rate_init` by
    `(t_ + 1) ** power_t` after each epoch. "adaptive" divides the rate by 5 each time that the loss stops
    improving, and ends training once the rate is down to 1e-6.
learning_rate_init : float, default 0.001
    The initial learning rate of "adam" and "sgd".
power_t : float, default 0.5
    The exponent of the "invscaling" schedule.
max_iter : int, default 200
    The most epochs of "adam" and "sgd", or iterations of "lbfgs" and "lm", in one `fit`.
shuffle : bool, default True
    Whether each epoch takes the rows in a new order.
random_state : int, RandomState or Generator, optional
    Fixes the initial weights, the validation split, the batches and dropout.
tol : float, default 0.0001
    The least fall of the loss, in scaled units, that counts as an improvement. With "lm" it is relative
    to the loss, and with "lbfgs" it is the tolerance on the gradient.
verbose : bool, default False
    Whether to print the loss after each epoch.
warm_start : bool, default False
    Whether `fit` goes on from the fitted weights and optimizer state.
momentum : float, default 0.9
    The momentum of "sgd", from 0 to 1.
nesterovs_momentum : bool, default True
    Whether "sgd" uses Nesterov's momentum.
early_stopping : bool, default False
    Whether to stop when the validation loss stops improving, and keep the best epoch's weights.
    "lbfgs" ignores it.
validation_fraction : float, default 0.1
    The share of the rows that early stopping holds out, unless `fit` is given `X_val`.
beta_1 : float, default 0.9
    Adam's decay rate for the mean of the gradient.
beta_2 : float, default 0.999
    Adam's decay rate for the mean of the squared gradient.
epsilon : float, default 1e-8
    What Adam adds to its denominator.
n_iter_no_change : int, default 10
    Training stops after more than this many epochs in a row without an improvement of `tol`.
max_fun : int, default 15000
    The most evaluations of the loss by "lbfgs".
dropout : float or list of float, default 0.0
    The share of hidden units to drop in training (Srivastava et al. 2014), or one for each hidden layer.
standardize : bool, default True
    Whether to scale the inputs, and a regressor's targets, inside the network. False gives
    scikit-learn's arithmetic.
backend : str or namespace, optional
    The array library to train on: "numpy", "cupy", "torch" or "jax". By default that of X.
device : optional
    One of the `backend`'s devices, such as a GPU's number.
engine : {"auto", "compiled", "array"}, default "auto"
    Whether to run compiled kernels, or the backend's array operations one by one."""

_MLP_ATTRIBUTES = f"""\
network_ : anymlp.MLP
    The fitted network. It takes unscaled data, and can be saved and exported.
coefs_ : list of array of shape (inputs, outputs)
    Each layer's weights, in the units of the data. Assigning or editing them changes the network.
    After a further fit the old list is read-only, so read the attribute again.
intercepts_ : list of array of shape (outputs,)
    Each layer's biases, which can be changed likewise.
loss_ : float
    The training loss of the last epoch.
best_loss_ : float or None
    The lowest training loss, or None with early stopping.
loss_curve_ : list of float
    The training loss of each epoch.
validation_loss_curve_ : list of float or None
    The validation loss after each epoch, or None without a validation set.
validation_scores_ : list of float or None
    The validation accuracy or R² after each epoch, or None without early stopping.
best_validation_score_ : float or None
    The highest validation score of the last fit, or None without early stopping.
n_iter_ : int
    The number of epochs in the last call of `fit` or `partial_fit`.
t_ : int
    The number of rows that "adam" or "sgd" has trained on, over all epochs.
n_layers_ : int
    The number of layers, with the inputs and the outputs.
n_outputs_ : int
    The number of output units. Two classes need one.
out_activation_ : str
    The output function, such as "identity", "logistic" or "softmax".
{INPUT_ATTRIBUTES}"""

with_shared_text = shared_text(
    sample_weight=SAMPLE_WEIGHT,
    mlp_summary=_MLP_SUMMARY,
    mlp_parameters=_MLP_PARAMETERS,
    mlp_attributes=_MLP_ATTRIBUTES,
    mlp_X="""\
X : array-like or sparse matrix of shape (n_samples, n_features)
    The inputs. A CuPy, PyTorch or JAX array is accepted too.""",
    mlp_errors=f"""{PREDICTION_ERRORS}
    If X has other columns than in the fit, or a missing or infinite value.""",
)
