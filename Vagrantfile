# A cgroup v2 machine with quotad and its tests ready: vagrant up && vagrant ssh -c 'cd /vagrant && make test'
Vagrant.configure("2") do |config|
  config.vm.box = "debian/trixie64"
  config.vm.synced_folder ".", "/vagrant", type: "rsync", rsync__exclude: [".venv/", ".venv-python/", ".cache/"]

  %w[libvirt virtualbox].each do |name|
    config.vm.provider name do |provider|
      provider.cpus = 2
      provider.memory = 6144
    end
  end

  config.vm.provision "shell", privileged: false, inline: <<~SHELL
    set -e
    sudo apt-get update -qq && sudo apt-get install -y -qq make
    cd /vagrant
    # Debian has no Python 3.15, so this brings one from conda-forge.
    make install set-up
    sudo quotad doctor
  SHELL
end
