from privray.cli.main import main

raise SystemExit(main())
