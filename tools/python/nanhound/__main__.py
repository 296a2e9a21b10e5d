from nanhound._launch import main

main()
