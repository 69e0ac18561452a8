"""The registry of CDS services. Each one implements `base.UseCase`."""

from typing import Any

from cds_service.services.base import UseCase
from cds_service.services.covid.use_case import CovidRisk
from cds_service.services.icans.use_case import IcansRisk
from cds_service.services.ici.use_case import IciRisk
from cds_service.services.ici_monitor import IciMonitor

USE_CASES: tuple[type[UseCase[Any]], ...] = (IciRisk, IciMonitor, CovidRisk, IcansRisk)
