# The public names. `__init__.py` imports each one on first use.

from . import datasets as datasets
from .api.bootstrap import bootstrap_edges as bootstrap_edges
from .api.check import check as check
from .api.compare import compare as compare
from .api.export import export as export
from .api.fit import dry_run as dry_run
from .api.fit import fit as fit
from .api.fit import fit_many as fit_many
from .api.fit_joint import fit_joint as fit_joint
from .api.infer import infer as infer
from .api.infer_lagged import infer_lagged as infer_lagged
from .api.path import path as path
from .api.refit import adaptive as adaptive
from .api.refit import refit as refit
from .api.submit import Submission as Submission
from .api.submit import submit as submit
from .core.errors import ConvergenceWarning as ConvergenceWarning
from .core.errors import DataWarning as DataWarning
from .core.errors import InputError as InputError
from .core.errors import JobError as JobError
from .core.errors import ModelWarning as ModelWarning
from .core.errors import NoSolutionError as NoSolutionError
from .core.errors import TooLargeError as TooLargeError
from .estimators.classifier import GaussianClassifier as GaussianClassifier
from .estimators.factor_analysis import FactorAnalysis as FactorAnalysis
from .estimators.function import graphical_lasso as graphical_lasso
from .estimators.graphical_lasso import GraphicalLasso as GraphicalLasso
from .estimators.graphical_lasso import GraphicalLassoCV as GraphicalLassoCV
from .estimators.group_sparse import GroupSparseCovariance as GroupSparseCovariance
from .estimators.group_sparse import GroupSparseCovarianceCV as GroupSparseCovarianceCV
from .estimators.portfolio import PortfolioCovariance as PortfolioCovariance
from .estimators.trace_norm_clustering import TraceNormClustering as TraceNormClustering
from .io.read import read as read
from .results.bootstrap import Bootstrap as Bootstrap
from .results.comparison import Comparison as Comparison
from .results.joint import Joint as Joint
from .results.path import AlphaPath as AlphaPath
from .results.result import Result as Result
from .store import cancel as cancel
from .store import job_status as job_status
from .store import open_path as open_path
from .store import open_result as open_result
from .viz.report import report as report

__version__: str
