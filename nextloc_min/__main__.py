from nextloc_min.cli import main

raise SystemExit(main())
