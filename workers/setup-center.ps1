<#
.SYNOPSIS
Prepares the center: a Redis server, and its ports in the firewall.
#>
[CmdletBinding(SupportsShouldProcess)]
param()

$ErrorActionPreference = 'Stop'

if (-not $WhatIfPreference) {
    net session | Out-Null
    if ($LASTEXITCODE -ne 0) { throw 'Open PowerShell with "Run as administrator", and run this again.' }
}

$installed = (Get-Command memurai, redis-server -ErrorAction SilentlyContinue) -or
    (Test-Path "$env:ProgramFiles/Memurai/memurai.exe")
if (-not $installed -and $PSCmdlet.ShouldProcess('Memurai', 'Install')) {
    winget install --exact --id Memurai.MemuraiDeveloper
    if ($LASTEXITCODE -ne 0) { throw 'winget failed. Install Memurai from memurai.com, and run this again.' }
}

if ($PSCmdlet.ShouldProcess('ports 6390 to 6399', 'Open to the local network')) {
    Remove-NetFirewallRule -Name 'add-package-redis' -ErrorAction SilentlyContinue
    New-NetFirewallRule -Name 'add-package-redis' -DisplayName 'add_package (Redis over TLS)' `
        -Direction Inbound -Protocol TCP -LocalPort '6390-6399' -RemoteAddress LocalSubnet `
        -Profile Any -Action Allow | Out-Null
}

Write-Host 'Now run: python init_compute.py laptop2 laptop3'
