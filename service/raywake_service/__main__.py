from raywake_service.cli.app import main

main()
