%{configs: [%{name: "default", files: %{included: ~w(lib/ mix/ test/)}}]}
