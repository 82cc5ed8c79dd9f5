from ulr_array._cli.main import main

raise SystemExit(main())
