from tf_labelguard.cli import main

raise SystemExit(main())
