"""What a call computes: its checks, axes, weights and reduction. No array is touched here."""

from xploss._plan.declarations import Domain, Input, Parameter
from xploss._plan.definition import Definition
from xploss._plan.layout import Layout
from xploss._plan.request import *
from xploss._plan.spec import Spec
from xploss._plan.stage import *
