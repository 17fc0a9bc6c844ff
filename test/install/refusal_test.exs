Code.require_file("support.exs", __DIR__)

defmodule Rexla.InstallRefusalTest do
  use ExUnit.Case, async: true

  import Rexla.InstallSupport

  alias Rexla.Build.{Prebuilt, Sources}

  @moduletag :mix
  @platform "x86_64-linux-gnu"

  setup do
    folder = folder()
    package = package(folder)
    [folder: folder, package: package, library: Path.join(package, Prebuilt.path(@platform))]
  end

  # These need no Nx and no other project.
  defp refusal(folder, env \\ []),
    do: run(folder, ~w(mix run), cd: "rexla", env: [ERL_LIBS: ""] ++ env, fails: true)

  describe "a prebuilt library is passed over" do
    test "on another platform", %{folder: folder, package: package} do
      edit("#{package}/prebuilt/index.json", @platform, "riscv64-linux-gnu")
      output = refusal(folder)
      assert output =~ "riscv64-linux-gnu, and this system is #{@platform}"
      assert output =~ ~r/`cargo` is not on PATH. Install Rust 1\.\d+ or later/
    end

    test "with musl, and not for a vendor's name" do
      for vendor <- ~w(pc- unknown- redhat- conda-) ++ [""] do
        assert Prebuilt.platform("x86_64-#{vendor}linux-gnu") == @platform
        assert Prebuilt.platform("x86_64-#{vendor}linux-musl") == "x86_64-linux-musl"
      end
    end

    test "if glibc is too old for it", %{folder: folder, package: package, library: library} do
      checksum = Sources.checksum(File.read!(library))
      edit(library, "GLIBC_2.14", "GLIBC_9.99")
      edit("#{package}/prebuilt/index.json", checksum, Sources.checksum(File.read!(library)))
      assert refusal(folder) =~ ~r/does not load here .*GLIBC_9\.99' not found/
    end

    test "if it is cut short", %{folder: folder, library: library} do
      File.write!(library, binary_part(File.read!(library), 0, 100_000))
      assert refusal(folder) =~ "librexla_nif.so is damaged"
    end

    test "if a source has changed", %{folder: folder, package: package} do
      File.write!("#{package}/native/ir/src/lib.rs", "\n", [:append])
      assert refusal(folder) =~ "the Rust sources are not those of the prebuilt libraries"
    end

    test "if its index has another format", %{folder: folder, package: package} do
      edit("#{package}/prebuilt/index.json", ~s("format":1), ~s("format":2))
      assert refusal(folder) =~ "prebuilt/index.json cannot be read"
    end
  end

  describe "a build from source names" do
    test "too old a Rust", %{folder: folder, package: package} do
      edit("#{package}/Cargo.toml", ~r/rust-version = ".*"/, ~s(rust-version = "1.1000"))

      assert refusal(folder, add_rust(folder)) =~
               ~r"needs Rust 1.1000 or later, and .*cargo is 1\."
    end

    test "a missing linker", %{folder: folder} do
      output = refusal(folder, [REXLA_BUILD: 1] ++ add_rust(folder))
      assert output =~ ~r/Rust needs a linker, and `.*cc` is not on PATH. Install a C compiler/
    end

    test "crates that cannot be had", %{folder: folder} do
      empty = [REXLA_BUILD: 1, CARGO_HOME: "#{folder}/cargo", CARGO_NET_OFFLINE: true]
      assert refusal(folder, add_rust(folder) ++ empty) =~ "Cargo cannot download the crates"
    end

    test "a wrong REXLA_BUILD", %{folder: folder} do
      assert refusal(folder, REXLA_BUILD: "yes") =~ ~s(must be 1, true, 0 or false, got: "yes")
    end
  end

  test "a library of another version is refused", %{folder: folder, package: package} do
    edit("#{package}/mix.exs", ~r/version: ".*"/, ~s(version: "99.0.0"))
    assert refusal(folder) =~ "was built for another version of Rexla than this code's, 99.0.0"
  end
end
