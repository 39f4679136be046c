"""How `quotad serve` starts its edge."""

import sys

from quotad.edge.process import serve

serve(sys.argv[1], uid=int(sys.argv[2]), parent=int(sys.argv[3]))
