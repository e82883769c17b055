from raywake_service.cli import main

main()
