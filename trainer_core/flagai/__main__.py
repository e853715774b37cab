"""One node of a FlagAI job that spans several."""

from trainer_core.flagai.ranks import node_main

raise SystemExit(node_main())
