from .episodes import summarise as summarise
from .episodes import summarise_held_out as summarise_held_out
from .statistics import clustered_mean_and_error as clustered_mean_and_error
from .statistics import concordance as concordance
from .statistics import interval as interval
from .statistics import mean_and_error as mean_and_error
from .turns import SOLVED as SOLVED
from .turns import progress as progress
