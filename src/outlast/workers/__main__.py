from outlast.workers.main import main

main()
