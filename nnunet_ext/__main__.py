from nnunet_ext.cli import main

main()
