from .audit import AuditedClip as AuditedClip
from .audit import DuplicatePair as DuplicatePair
from .audit import find_duplicate_pairs as find_duplicate_pairs
from .audit import serialize_pairs as serialize_pairs
from .match import find_matches as find_matches
from .signature import SIGNATURE_DTYPE as SIGNATURE_DTYPE
from .signature import SignatureBuilder as SignatureBuilder
from .signature import get_reduction_factor as get_reduction_factor
